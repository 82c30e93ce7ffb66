{{- if .Values.cache.size }}
{{- if .Values.cache.volume }}{{ fail "cache.size and cache.volume both make the cache's volume: give one" }}{{ end }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "octavo.metadata" (dict "root" . "part" "cache") | nindent 2 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.cache.size }}}
{{- end }}
