name: Documents
tuples:
  - {user: "team:writers#member", relation: reader, object: "document:sample"}
  - {user: "user:member", relation: member, object: "team:writers"}
  - {user: "user:outcast", relation: member, object: "team:writers"}
  - {user: "user:outcast", relation: banned, object: "document:sample"}
tests:
  - name: A ban outweighs the team's access
    check:
      - user: user:member
        object: document:sample
        assertions:
          view: true
      - users: [user:outcast, user:stranger]
        object: document:sample
        assertions:
          view: false
