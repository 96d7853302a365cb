package authz

default allow := false

allow if input.role == "admin"

allow if {
	input.role == "auditor"
	input.action == "read"
}
