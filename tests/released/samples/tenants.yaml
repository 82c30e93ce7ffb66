tenants:
  - name: search
    keys: [sk-one, "env:SEARCH_KEY"]
    tokens_per_minute: 20000
    requests_per_minute: 600
    max_concurrent: 8
    max_tokens: 512
    weight: 2
    cache_group: support
  - name: prometheus
    keys: ["sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"]
    role: metrics
