"""What blame, effect and diagnose share: taking the steps of a run again with one change, through any kill."""
