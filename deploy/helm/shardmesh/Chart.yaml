apiVersion: v2
name: shardmesh
description: Serves a large language model that is split across devices and hosts
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
