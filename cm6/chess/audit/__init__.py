"""The audit of decision rows. Like cm6/audit, it shares no logic with their builder."""
