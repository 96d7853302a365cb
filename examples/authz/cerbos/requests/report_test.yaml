name: Reports
principals:
  employee: {id: employee, roles: [employee]}
  manager: {id: manager, roles: [manager]}
resources:
  expenses: {kind: report, id: expenses}
tests:
  - name: Only managers approve
    input:
      principals: [employee, manager]
      resources: [expenses]
      actions: [view, approve]
    expected:
      - {principal: employee, resource: expenses, actions: {view: EFFECT_ALLOW, approve: EFFECT_DENY}}
      - {principal: manager, resource: expenses, actions: {view: EFFECT_ALLOW, approve: EFFECT_ALLOW}}
