apiVersion: v2
name: fleetcap
description: Runs a diagnostic capture on many nodes at once, and never leaves monitoring off
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
