assertions:
  assertTrue:
    - document:plan#view@user:member
  assertFalse:
    - document:plan#view@user:outcast
    - document:plan#view@user:stranger
