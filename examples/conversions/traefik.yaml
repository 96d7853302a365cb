# Traefik 2.11 to 3.0, which drops the API group traefik.containo.us.
#
# In a cluster, an object of another group is a new object. Traefik's RBAC must cover traefik.io.
# Traefik 3 also reads the text of `match` by a new syntax, which no schema shows and these rules leave alone.
apiVersion: seatrial.dev/v1
kind: Conversion
rules:
  - kind:
      - IngressRoute
      - IngressRouteTCP
      - IngressRouteUDP
      - Middleware
      - MiddlewareTCP
      - ServersTransport
      - TLSOption
      - TLSStore
      - TraefikService
    from: traefik.containo.us/v1alpha1
    to: traefik.io/v1alpha1

  # With the same from and to, this also takes the objects that were in the new group already.
  - kind: [Middleware, MiddlewareTCP]
    from: traefik.io/v1alpha1
    to: traefik.io/v1alpha1
    steps:
      - move: {from: spec.ipWhiteList, to: spec.ipAllowList}
