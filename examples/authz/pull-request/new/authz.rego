package authz

default allow := false

allow if input.role == "admin"

allow if {
	input.role == "editor"
	input.action == "publish"
}

allow if input.role == "support"
