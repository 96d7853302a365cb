package authz

test_admins_delete if allow with input as {"role": "admin", "action": "delete"}

test_editors_do_not_publish if not allow with input as {"role": "editor", "action": "publish"}

test_auditors_read if allow with input as {"role": "auditor", "action": "read"}
