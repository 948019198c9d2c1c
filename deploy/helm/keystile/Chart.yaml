apiVersion: v2
name: keystile
description: A shared egress gateway for AI agents
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
