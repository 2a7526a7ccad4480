{ global: lockstep_*; local: *; };
