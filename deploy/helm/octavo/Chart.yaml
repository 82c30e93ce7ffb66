apiVersion: v2
name: octavo
description: A gateway before pools of octavo replicas
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
