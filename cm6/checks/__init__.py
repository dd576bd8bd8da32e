"""What cm6 finds out about a task before step 1, and the search for state that no checkpoint would hold."""
