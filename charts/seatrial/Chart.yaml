apiVersion: v2
name: seatrial
description: Seatrial's operator for authorization services, and its conversion webhook
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
