package authz

test_admins_delete if allow with input as {"role": "admin", "action": "delete"}

test_editors_publish if allow with input as {"role": "editor", "action": "publish"}
