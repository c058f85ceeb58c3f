apiVersion: v2
name: driftgate
description: A gateway in front of a canary's Service, which audits its replies against a reference.
version: 0.1.0
