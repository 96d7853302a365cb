package authz

import rego.v1

default allow := false

allow if input.user.role == "admin"

# Anyone may publish a release whose version is well formed.
allow if {
	input.action == "publish"
	semver.is_valid(input.version)
}
