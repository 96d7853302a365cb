apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: authorizationservices.seatrial.dev
spec:
  group: seatrial.dev
  scope: Namespaced
  names:
    kind: AuthorizationService
    plural: authorizationservices
    singular: authorizationservice
    shortNames:
      - authz
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: An authorization service whose changes are gated on its decisions.
          type: object
          required:
            - spec
          properties:
            apiVersion:
              type: string
            kind:
              type: string
            metadata:
              type: object
              properties:
                name:
                  type: string
                  pattern: "^[a-z]([-a-z0-9]*[a-z0-9])?$"
                  maxLength: 43
            spec:
              properties:
                engine:
                  enum:
                    - opa
                    - cerbos
                    - spicedb
                    - openfga
                  type: string
                  x-kubernetes-validations:
                    - message: "cannot be changed; make another AuthorizationService"
                      rule: self == oldSelf
                version:
                  maxLength: 128
                  pattern: "^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
                  type: string
                image:
                  pattern: "^\\S+$"
                  type: string
                  description: "The version is its tag, unless it has a tag or a digest. Its entrypoint is the engine."
                replicas:
                  minimum: 0
                  type: integer
                  description: "If it is not set, the operator leaves the Deployment's count to an autoscaler."
                policy:
                  properties:
                    configMap:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    secret:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    bundle:
                      properties:
                        url:
                          description: "A .tar.gz of the files, of at most 1 MiB."
                          maxLength: 2048
                          pattern: "^https?://[^@?#\\s]+$"
                          type: string
                        digest:
                          description: The SHA-256 of that download.
                          pattern: "^sha256:[0-9a-f]{64}$"
                          type: string
                        secret:
                          maxLength: 253
                          pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                          type: string
                          description: "A Secret whose key `token` is sent as a bearer token."
                      required:
                        - url
                        - digest
                      type: object
                  type: object
                  x-kubernetes-validations:
                    - message: "give one of configMap, secret and bundle"
                      rule: "[has(self.configMap), has(self.secret), has(self.bundle)].exists_one(given, given)"
                  description: "Rego and data, Cerbos's policies, SpiceDB's schema, or OpenFGA's model."
                decisions:
                  properties:
                    configMap:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    secret:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    bundle:
                      properties:
                        url:
                          description: "A .tar.gz of the files, of at most 1 MiB."
                          maxLength: 2048
                          pattern: "^https?://[^@?#\\s]+$"
                          type: string
                        digest:
                          description: The SHA-256 of that download.
                          pattern: "^sha256:[0-9a-f]{64}$"
                          type: string
                        secret:
                          maxLength: 253
                          pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                          type: string
                          description: "A Secret whose key `token` is sent as a bearer token."
                      required:
                        - url
                        - digest
                      type: object
                  type: object
                  x-kubernetes-validations:
                    - message: "give one of configMap, secret and bundle"
                      rule: "[has(self.configMap), has(self.secret), has(self.bundle)].exists_one(given, given)"
                  description: "The requests that every change is compared on, as `seatrial authz compare` reads them."
                promote:
                  maxLength: 128
                  type: string
                  description: Accepts the one set of held differences that has this digest.
                adopt:
                  description: "Take over an existing Service of this name, once its decisions are matched."
                  type: boolean
                paused:
                  description: Neither roll out nor repair.
                  type: boolean
                flags:
                  description: "Further flags for the engine, each as --name or --name=value."
                  items:
                    type: string
                  type: array
                config:
                  description: "The content of OPA's or Cerbos's configuration file."
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                env:
                  properties:
                    secret:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                  required:
                    - secret
                  type: object
                  description: Each key of this Secret becomes an environment variable.
                token:
                  properties:
                    secret:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                  required:
                    - secret
                  type: object
                  description: "The key `token` of this Secret is the operator's bearer token, for an OPA that authenticates its clients."
                tls:
                  properties:
                    secret:
                      description: "A Secret with tls.crt and tls.key, and ca.crt unless the certificate signs itself."
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    serverName:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                      description: "A name in the certificate, which the operator verifies. Default: NAME.NAMESPACE.svc"
                  required:
                    - secret
                  type: object
                resources:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                pod:
                  properties:
                    labels:
                      type: object
                      additionalProperties:
                        type: string
                    annotations:
                      type: object
                      additionalProperties:
                        type: string
                    nodeSelector:
                      type: object
                      additionalProperties:
                        type: string
                    tolerations:
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    affinity:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    topologySpreadConstraints:
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    priorityClassName:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    serviceAccountName:
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    imagePullSecrets:
                      items:
                        type: object
                        additionalProperties:
                          type: string
                      type: array
                    securityContext:
                      description: "Replaces the default, which meets the restricted Pod Security level as user 65532."
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    volumes:
                      description: "Further volumes, also of a migration's Job."
                      items:
                        properties:
                          name:
                            maxLength: 253
                            pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                            type: string
                          mountPath:
                            type: string
                            description: "Where the engine's container has it. It is short for an entry of pod.volumeMounts."
                          configMap:
                            properties:
                              name:
                                maxLength: 253
                                pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                                type: string
                              items:
                                items:
                                  properties:
                                    key:
                                      type: string
                                    path:
                                      type: string
                                  required:
                                    - key
                                    - path
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              optional:
                                type: boolean
                            required:
                              - name
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          secret:
                            properties:
                              secretName:
                                maxLength: 253
                                pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                                type: string
                              items:
                                items:
                                  properties:
                                    key:
                                      type: string
                                    path:
                                      type: string
                                  required:
                                    - key
                                    - path
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                              optional:
                                type: boolean
                            required:
                              - secretName
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        required:
                          - name
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    volumeMounts:
                      description: "Further mounts of the engine's container."
                      items:
                        properties:
                          name:
                            maxLength: 253
                            pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                            type: string
                          mountPath:
                            type: string
                        required:
                          - name
                          - mountPath
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    sidecars:
                      description: "Containers that start before the engine and end after it, also in a migration's Job."
                      items:
                        properties:
                          name:
                            maxLength: 253
                            pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                            type: string
                          image:
                            type: string
                          ports:
                            items:
                              properties:
                                containerPort:
                                  maximum: 65535
                                  minimum: 1
                                  type: integer
                                name:
                                  type: string
                              required:
                                - containerPort
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          volumeMounts:
                            items:
                              properties:
                                name:
                                  maxLength: 253
                                  pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                                  type: string
                                mountPath:
                                  type: string
                              required:
                                - name
                                - mountPath
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                        required:
                          - name
                          - image
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    ports:
                      description: "Further ports of the engine's container."
                      items:
                        properties:
                          containerPort:
                            maximum: 65535
                            minimum: 1
                            type: integer
                          name:
                            type: string
                        required:
                          - containerPort
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                  type: object
                service:
                  properties:
                    type:
                      enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                      type: string
                      description: "Default: ClusterIP, or the type of an adopted Service."
                    ports:
                      description: "Further ports, beside the engine's."
                      items:
                        properties:
                          name:
                            description: A port with the name or the number of one that the Service has anyway replaces it.
                            maxLength: 253
                            pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                            type: string
                          port:
                            maximum: 65535
                            minimum: 1
                            type: integer
                          targetPort:
                            description: "Default: where the port that it replaces leads, or else the same number."
                            x-kubernetes-int-or-string: true
                        required:
                          - name
                          - port
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                    annotations:
                      description: Such as those that keep a load balancer internal.
                      type: object
                      additionalProperties:
                        type: string
                  type: object
                rollout:
                  properties:
                    startTimeout:
                      description: "How long a candidate may take to give its first decision. Default: 5m"
                      maxLength: 32
                      pattern: "^([0-9]{1,6}(\\.[0-9]+)?(h|ms|m|s))+$"
                      type: string
                    watch:
                      description: "How long after the switch a failure is rolled back. Default: 20s"
                      maxLength: 32
                      pattern: "^([0-9]{1,6}(\\.[0-9]+)?(h|ms|m|s))+$"
                      type: string
                    drain:
                      description: "How long pods are kept once they are no longer needed. Default: 10s"
                      maxLength: 32
                      pattern: "^([0-9]{1,6}(\\.[0-9]+)?(h|ms|m|s))+$"
                      type: string
                    recheck:
                      description: "How often the serving revision is asked its requests again. Default: 5m"
                      maxLength: 32
                      pattern: "^([0-9]{1,6}(\\.[0-9]+)?(h|ms|m|s))+$"
                      type: string
                  type: object
                spicedb:
                  properties:
                    secret:
                      description: A Secret with datastore_uri and preshared_key.
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    migration:
                      properties:
                        secret:
                          maxLength: 253
                          pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                          type: string
                          description: "A Secret whose datastore_uri only the Job gets. Default: the pods' own."
                        serviceAccountAnnotations:
                          description: "For the ServiceAccount NAME-migration, which exists only while a migration runs."
                          type: object
                          additionalProperties:
                            type: string
                        flags:
                          items:
                            type: string
                          type: array
                      type: object
                    scratchLimit:
                      description: "The most relationships to copy into memory when a schema is tried. Default: 1000000"
                      minimum: 1
                      type: integer
                    datastore:
                      enum:
                        - postgres
                        - cockroachdb
                        - mysql
                        - spanner
                      type: string
                      x-kubernetes-validations:
                        - message: "cannot be changed; make another AuthorizationService"
                          rule: self == oldSelf
                    updateGraph:
                      properties:
                        configMap:
                          maxLength: 253
                          pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                          type: string
                        secret:
                          maxLength: 253
                          pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                          type: string
                        bundle:
                          properties:
                            url:
                              description: "A .tar.gz of the files, of at most 1 MiB."
                              maxLength: 2048
                              pattern: "^https?://[^@?#\\s]+$"
                              type: string
                            digest:
                              description: The SHA-256 of that download.
                              pattern: "^sha256:[0-9a-f]{64}$"
                              type: string
                            secret:
                              maxLength: 253
                              pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                              type: string
                              description: "A Secret whose key `token` is sent as a bearer token."
                          required:
                            - url
                            - digest
                          type: object
                      type: object
                      x-kubernetes-validations:
                        - message: "give one of configMap, secret and bundle"
                          rule: "[has(self.configMap), has(self.secret), has(self.bundle)].exists_one(given, given)"
                      description: "One file, in the format of the official operator's update-graph.yaml."
                    channel:
                      type: string
                      description: "Default: the graph's default channel for the datastore."
                    dispatch:
                      type: boolean
                      description: "Whether the pods of a revision share work, which they do without TLS. Default: true, unless tls is set."
                  required:
                    - secret
                    - datastore
                    - updateGraph
                  type: object
                openfga:
                  properties:
                    secret:
                      description: A Secret with datastore_uri and preshared_key.
                      maxLength: 253
                      pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                      type: string
                    migration:
                      properties:
                        secret:
                          maxLength: 253
                          pattern: "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
                          type: string
                          description: "A Secret whose datastore_uri only the Job gets. Default: the pods' own."
                        serviceAccountAnnotations:
                          description: "For the ServiceAccount NAME-migration, which exists only while a migration runs."
                          type: object
                          additionalProperties:
                            type: string
                        flags:
                          items:
                            type: string
                          type: array
                      type: object
                    scratchLimit:
                      description: "The most tuples to copy into memory for a new model. Only those that the requests reach count. Default: 20000"
                      minimum: 1
                      type: integer
                    datastore:
                      enum:
                        - postgres
                        - mysql
                      type: string
                      x-kubernetes-validations:
                        - message: "cannot be changed; make another AuthorizationService"
                          rule: self == oldSelf
                    store:
                      description: The name or id of the store that gets the model. A store that has this name is created if there is none.
                      maxLength: 64
                      minLength: 3
                      pattern: "^[A-Za-z0-9 ./^_&@-]+$"
                      type: string
                      x-kubernetes-validations:
                        - message: "cannot be changed; make another AuthorizationService"
                          rule: self == oldSelf
                  required:
                    - secret
                    - datastore
                    - store
                  type: object
              required:
                - engine
                - version
                - policy
                - decisions
              type: object
              x-kubernetes-validations:
                - message: "the engine spicedb, and no other, needs spec.spicedb"
                  rule: "(self.engine == 'spicedb') == has(self.spicedb)"
                - message: "the engine openfga, and no other, needs spec.openfga"
                  rule: "(self.engine == 'openfga') == has(self.openfga)"
            status:
              properties:
                format:
                  type: integer
                observedGeneration:
                  type: integer
                phase:
                  type: string
                servingVersion:
                  type: string
                conditions:
                  items:
                    properties:
                      type:
                        type: string
                      status:
                        type: string
                      reason:
                        type: string
                      message:
                        type: string
                      lastTransitionTime:
                        format: date-time
                        type: string
                      observedGeneration:
                        type: integer
                    required:
                      - type
                      - status
                      - reason
                      - message
                      - lastTransitionTime
                      - observedGeneration
                    type: object
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys:
                    - type
                serving:
                  properties:
                    revision:
                      description: "The digest of the revision's copy."
                      type: string
                    deployment:
                      type: string
                    version:
                      type: string
                    configuration:
                      type: string
                    policy:
                      type: string
                    requests:
                      type: string
                    credentials:
                      type: string
                    declared:
                      description: The digest of the spec and the sources that it fulfils. A step on the way there has none.
                      type: string
                    decisions:
                      description: "A fingerprint of its answers to its own requests, as last asked."
                      type: string
                    storedSchema:
                      type: string
                    admitted:
                      description: How it passed the gate.
                      type: string
                    problem:
                      description: Why its decisions or its schema could not be confirmed.
                      type: string
                    datastore:
                      properties:
                        migration:
                          description: The last one that a pod has confirmed.
                          type: string
                        attempted:
                          description: Later ones that may have been applied.
                          items:
                            type: string
                          type: array
                        baseline:
                          description: "The digest of the answers from before a migration, until new pods have been compared with them."
                          type: string
                      type: object
                      description: "The state of its datastore, once a later revision names another."
                    service:
                      description: "The type, the ports and the annotations of the Service, where they are not the default."
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    tlsSecret:
                      description: The Secret that its certificate came from.
                      type: string
                    renewal:
                      description: "The digest of its files with a renewed certificate, if its pods use those."
                      type: string
                  required:
                    - revision
                    - deployment
                    - version
                    - configuration
                    - policy
                    - requests
                  type: object
                previous:
                  properties:
                    revision:
                      description: "The digest of the revision's copy."
                      type: string
                    deployment:
                      type: string
                    version:
                      type: string
                    configuration:
                      type: string
                    policy:
                      type: string
                    requests:
                      type: string
                    credentials:
                      type: string
                    declared:
                      description: The digest of the spec and the sources that it fulfils. A step on the way there has none.
                      type: string
                    decisions:
                      description: "A fingerprint of its answers to its own requests, as last asked."
                      type: string
                    storedSchema:
                      type: string
                    admitted:
                      description: How it passed the gate.
                      type: string
                    problem:
                      description: Why its decisions or its schema could not be confirmed.
                      type: string
                    datastore:
                      properties:
                        migration:
                          description: The last one that a pod has confirmed.
                          type: string
                        attempted:
                          description: Later ones that may have been applied.
                          items:
                            type: string
                          type: array
                        baseline:
                          description: "The digest of the answers from before a migration, until new pods have been compared with them."
                          type: string
                      type: object
                      description: "The state of its datastore, once a later revision names another."
                    service:
                      description: "The type, the ports and the annotations of the Service, where they are not the default."
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    tlsSecret:
                      description: The Secret that its certificate came from.
                      type: string
                    renewal:
                      description: "The digest of its files with a renewed certificate, if its pods use those."
                      type: string
                  required:
                    - revision
                    - deployment
                    - version
                    - configuration
                    - policy
                    - requests
                  type: object
                  description: The last known-good revision before the serving one.
                rollout:
                  properties:
                    phase:
                      enum:
                        - Checking
                        - Migrating
                        - Starting
                        - Comparing
                        - Switching
                        - Watching
                        - Draining
                        - Held
                        - RollingBack
                        - Refused
                        - Failed
                      type: string
                    since:
                      format: date-time
                      type: string
                    started:
                      format: date-time
                      type: string
                    declared:
                      type: string
                    retry:
                      type: string
                    candidate:
                      properties:
                        revision:
                          description: "The digest of the revision's copy."
                          type: string
                        deployment:
                          type: string
                        version:
                          type: string
                        configuration:
                          type: string
                        policy:
                          type: string
                        requests:
                          type: string
                        credentials:
                          type: string
                        declared:
                          description: The digest of the spec and the sources that it fulfils. A step on the way there has none.
                          type: string
                        decisions:
                          description: "A fingerprint of its answers to its own requests, as last asked."
                          type: string
                        storedSchema:
                          type: string
                        admitted:
                          description: How it passed the gate.
                          type: string
                        problem:
                          description: Why its decisions or its schema could not be confirmed.
                          type: string
                        datastore:
                          properties:
                            migration:
                              description: The last one that a pod has confirmed.
                              type: string
                            attempted:
                              description: Later ones that may have been applied.
                              items:
                                type: string
                              type: array
                            baseline:
                              description: "The digest of the answers from before a migration, until new pods have been compared with them."
                              type: string
                          type: object
                          description: "The state of its datastore, once a later revision names another."
                        service:
                          description: "The type, the ports and the annotations of the Service, where they are not the default."
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        tlsSecret:
                          description: The Secret that its certificate came from.
                          type: string
                        renewal:
                          description: "The digest of its files with a renewed certificate, if its pods use those."
                          type: string
                      required:
                        - revision
                        - deployment
                        - version
                        - configuration
                        - policy
                        - requests
                      type: object
                    reason:
                      type: string
                    message:
                      type: string
                    migration:
                      type: string
                    job:
                      description: "The Job that inspects or migrates the datastore, once it has been made."
                      type: string
                    inspection:
                      properties:
                        migration:
                          description: The one that the datastore is at. There is none if it is empty.
                          type: string
                        head:
                          description: The one that the release needs.
                          type: string
                      type: object
                      description: "What the engine's program said about the datastore."
                    restarts:
                      type: integer
                    hasDiffered:
                      type: boolean
                    isRollback:
                      description: "The candidate is the previous revision, and is not compared."
                      type: boolean
                    earlier:
                      properties:
                        revision:
                          description: "The digest of the revision's copy."
                          type: string
                        deployment:
                          type: string
                        version:
                          type: string
                        configuration:
                          type: string
                        policy:
                          type: string
                        requests:
                          type: string
                        credentials:
                          type: string
                        declared:
                          description: The digest of the spec and the sources that it fulfils. A step on the way there has none.
                          type: string
                        decisions:
                          description: "A fingerprint of its answers to its own requests, as last asked."
                          type: string
                        storedSchema:
                          type: string
                        admitted:
                          description: How it passed the gate.
                          type: string
                        problem:
                          description: Why its decisions or its schema could not be confirmed.
                          type: string
                        datastore:
                          properties:
                            migration:
                              description: The last one that a pod has confirmed.
                              type: string
                            attempted:
                              description: Later ones that may have been applied.
                              items:
                                type: string
                              type: array
                            baseline:
                              description: "The digest of the answers from before a migration, until new pods have been compared with them."
                              type: string
                          type: object
                          description: "The state of its datastore, once a later revision names another."
                        service:
                          description: "The type, the ports and the annotations of the Service, where they are not the default."
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        tlsSecret:
                          description: The Secret that its certificate came from.
                          type: string
                        renewal:
                          description: "The digest of its files with a renewed certificate, if its pods use those."
                          type: string
                      required:
                        - revision
                        - deployment
                        - version
                        - configuration
                        - policy
                        - requests
                      type: object
                      description: What was the previous revision until the switch.
                  required:
                    - phase
                    - since
                    - started
                    - declared
                  type: object
                comparison:
                  properties:
                    reason:
                      type: string
                    message:
                      type: string
                    digest:
                      description: What spec.promote must be to accept it. There is none if it cannot be promoted.
                      type: string
                    requests:
                      type: integer
                    passedOver:
                      type: integer
                    intended:
                      type: integer
                    counts:
                      type: object
                      additionalProperties:
                        type: integer
                    differences:
                      items:
                        properties:
                          rule:
                            type: string
                          source:
                            type: string
                          request:
                            type: string
                          message:
                            type: string
                        required:
                          - rule
                          - source
                          - message
                        type: object
                      type: array
                    unreached:
                      description: Changed rules that no request reaches. They hold no rollout.
                      items:
                        properties:
                          rule:
                            type: string
                          source:
                            type: string
                          request:
                            type: string
                          message:
                            type: string
                        required:
                          - rule
                          - source
                          - message
                        type: object
                      type: array
                  required:
                    - reason
                    - message
                  type: object
                datastore:
                  properties:
                    migration:
                      description: The last one that a pod has confirmed.
                      type: string
                    attempted:
                      description: Later ones that may have been applied.
                      items:
                        type: string
                      type: array
                    baseline:
                      description: "The digest of the answers from before a migration, until new pods have been compared with them."
                      type: string
                  type: object
                adopted:
                  properties:
                    spec:
                      description: The Service as it was found.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    replicas:
                      type: integer
                  required:
                    - spec
                  type: object
                rollbackRequest:
                  properties:
                    request:
                      description: The last value of the annotation seatrial.dev/rollback that was answered.
                      type: string
                    refusal:
                      type: string
                  required:
                    - request
                  type: object
                rolledBack:
                  properties:
                    left:
                      properties:
                        revision:
                          description: "The digest of the revision's copy."
                          type: string
                        deployment:
                          type: string
                        version:
                          type: string
                        configuration:
                          type: string
                        policy:
                          type: string
                        requests:
                          type: string
                        credentials:
                          type: string
                        declared:
                          description: The digest of the spec and the sources that it fulfils. A step on the way there has none.
                          type: string
                        decisions:
                          description: "A fingerprint of its answers to its own requests, as last asked."
                          type: string
                        storedSchema:
                          type: string
                        admitted:
                          description: How it passed the gate.
                          type: string
                        problem:
                          description: Why its decisions or its schema could not be confirmed.
                          type: string
                        datastore:
                          properties:
                            migration:
                              description: The last one that a pod has confirmed.
                              type: string
                            attempted:
                              description: Later ones that may have been applied.
                              items:
                                type: string
                              type: array
                            baseline:
                              description: "The digest of the answers from before a migration, until new pods have been compared with them."
                              type: string
                          type: object
                          description: "The state of its datastore, once a later revision names another."
                        service:
                          description: "The type, the ports and the annotations of the Service, where they are not the default."
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        tlsSecret:
                          description: The Secret that its certificate came from.
                          type: string
                        renewal:
                          description: "The digest of its files with a renewed certificate, if its pods use those."
                          type: string
                      required:
                        - revision
                        - deployment
                        - version
                        - configuration
                        - policy
                        - requests
                      type: object
                      description: The revision that is not rolled out again.
                    declared:
                      type: string
                    lasting:
                      description: "The digest of its spec and its sources, but for the requests and the certificate."
                      type: string
                    retry:
                      type: string
                  required:
                    - left
                    - declared
                  type: object
                drift:
                  description: The latest repairs.
                  items:
                    properties:
                      object:
                        type: string
                      change:
                        type: string
                      by:
                        type: string
                      time:
                        format: date-time
                        type: string
                    required:
                      - object
                      - change
                      - by
                      - time
                    type: object
                  type: array
                address:
                  type: string
                replicas:
                  type: integer
                readyReplicas:
                  type: integer
                selector:
                  type: string
              type: object
      subresources:
        status: {}
        scale:
          specReplicasPath: ".spec.replicas"
          statusReplicasPath: ".status.replicas"
          labelSelectorPath: ".status.selector"
      additionalPrinterColumns:
        - name: Engine
          type: string
          jsonPath: ".spec.engine"
        - name: Version
          type: string
          jsonPath: ".spec.version"
        - name: Serving
          type: string
          jsonPath: ".status.servingVersion"
        - name: Ready
          type: string
          jsonPath: ".status.conditions[?(@.type==\"Ready\")].status"
        - name: Match
          type: string
          jsonPath: ".status.conditions[?(@.type==\"DecisionsMatch\")].status"
        - name: Phase
          type: string
          jsonPath: ".status.phase"
        - name: Reason
          type: string
          jsonPath: ".status.conditions[?(@.type==\"Progressing\")].reason"
        - name: Age
          type: date
          jsonPath: ".metadata.creationTimestamp"
        - name: Message
          type: string
          jsonPath: ".status.conditions[?(@.type==\"Progressing\")].message"
          priority: 1
