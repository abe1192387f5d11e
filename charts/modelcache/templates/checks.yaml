{{- /* What the values schema cannot say, or cannot say clearly. */ -}}
{{- $_ := required "origin is not set; give --set origin=s3://bucket[/prefix]" .Values.origin }}
{{- if and (hasPrefix "r2://" .Values.origin) (not (or .Values.endpointUrl .Values.credentials.secretName .Values.worker.env)) }}
{{- fail "an r2:// origin needs an endpoint; set endpointUrl to https://ACCOUNT_ID.r2.cloudflarestorage.com" }}
{{- end }}
{{- if and .Values.sharedVolume.claimName .Values.sharedVolume.nfs }}
{{- fail "sharedVolume has both claimName and nfs; set only one" }}
{{- end }}
{{- range $key, $path := dict "cache.hostPath" .Values.cache.hostPath "runDir" .Values.runDir "origin" .Values.origin }}
{{- if or (hasPrefix (print $.Values.mountpoint "/") (print $path "/")) (hasPrefix (print $path "/") $.Values.mountpoint) }}
{{- if $path }}{{ fail (printf "%s (%s) overlaps the mountpoint; give it a directory of its own" $key $path) }}{{ end }}
{{- end }}
{{- end }}
{{- if and .Values.webhook.enabled .Values.webhook.tls.secretName (not (or .Values.webhook.tls.caBundle .Values.webhook.annotations)) }}
{{- fail "nothing would trust webhook.tls.secretName; set webhook.tls.caBundle, or a CA injector's webhook.annotations" }}
{{- end }}
