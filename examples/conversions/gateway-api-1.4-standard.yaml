# Gateway API 1.4, from the experimental channel to the standard one.
#
# The standard channel has no equivalent for TCPRoute, TLSRoute and UDPRoute, or for experimental fields such as a
# Gateway's spec.tls and the CORS filter. Dropping them would change what is served, so `check` goes on reporting them.
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind: BackendTLSPolicy
    from: gateway.networking.k8s.io/v1alpha3
    to: gateway.networking.k8s.io/v1
