{{/* Short enough to leave room for a pool's name within a DNS label. */}}
{{- define "octavo.name" -}}
{{- if gt (len .Release.Name) 40 }}{{ fail "the release's name is over 40 characters: choose a shorter one" }}{{ end -}}
{{- .Release.Name -}}
{{- end }}

{{- define "octavo.secret" -}}
{{- .Values.keys.secret | default (printf "%s-keys" .Release.Name) | quote -}}
{{- end }}

{{/* The rest take `root`, and `part`: gateway, or pool-NAME. */}}
{{- define "octavo.selector" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{- define "octavo.metadata" -}}
name: {{ include "octavo.name" .root }}-{{ .part }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "octavo.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* These also take `own`: the gateway's values, or those of a pool's replicas. */}}
{{- define "octavo.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .root.Values.shutdownTimeout 15 }}
securityContext: {{ toJson .root.Values.podSecurityContext }}
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
affinity: {{ toJson .own.affinity }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "octavo.selector" . | nindent 8 }}
{{- with .own.image.pullSecrets | default .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "octavo.container" -}}
{{- $image := mergeOverwrite (deepCopy .root.Values.image) .own.image -}}
image: "{{ $image.repository }}:{{ $image.tag | default .root.Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{ toJson .root.Values.securityContext }}
resources: {{ toJson .own.resources }}
ports:
  - {name: http, containerPort: 8000}
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}

{{/* toJson, since `quote` alone writes a million as 1e+06. */}}
{{- define "octavo.args" -}}
- --shutdown-timeout={{ int .root.Values.shutdownTimeout }}
{{- range .own.args }}
- {{ kindIs "string" . | ternary . (toJson .) | toJson }}
{{- end }}
{{- end }}

{{/* Takes a list: the root, a variable, the Secret's entry for it, and whether that may be absent. */}}
{{- define "octavo.key" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "octavo.secret" (first .) }}, key: {{ index . 2 }}, optional: {{ last . }}}
{{- end }}

{{- define "octavo.disruptionBudget" -}}
{{- if .root.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .root.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "octavo.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{- define "octavo.serviceMonitor" -}}
{{- $monitor := .root.Values.serviceMonitor }}
{{- if $monitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "octavo.metadata" . | nindent 2 }}
    {{- with $monitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "octavo.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitor.interval }}
      {{- if and .root.Values.keys.tenants (eq .part "gateway") }}
      authorization:
        credentials: {name: {{ include "octavo.secret" .root }}, key: metrics-key}
      {{- end }}
{{- end }}
{{- end }}

{{/* The gateway's --pools file. */}}
{{- define "octavo.pools" -}}
version: 1
pools:
{{- range .Values.pools }}
{{- $service := printf "%s-pool-%s.%s.svc" (include "octavo.name" $) .name $.Release.Namespace }}
  - {{ set (omit . "replicas") "upstreams" (list (printf "dns+http://%s:8000" $service)) | toJson }}
{{- end }}
{{- end }}
