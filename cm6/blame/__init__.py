"""`cm6 blame`: forecasts of what each sample did to a loss, from a walk back through the run, tested by reruns."""
