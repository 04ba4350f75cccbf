"""The commands that combine several packages: `check`, `cfg`, `explain`, `demo` and `resume`."""
