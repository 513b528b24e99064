def require_clock(name, spec):  # type: ignore[no-untyped-def]
    spec.require_clock(name)
