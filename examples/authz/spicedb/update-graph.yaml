# Two releases, to show the format. For real use, take the graph that the official SpiceDB operator publishes.
channels:
  - name: stable
    metadata: {datastore: postgres, default: "true"}
    nodes:
      - {id: v1.54.0, tag: v1.54.0, migration: populate-schema-tables}
      - {id: v1.52.0, tag: v1.52.0, migration: add-index-for-transaction-gc}
    edges:
      v1.52.0: [v1.54.0]
