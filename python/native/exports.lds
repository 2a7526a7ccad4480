{ global: PyInit__runtime; local: *; };
