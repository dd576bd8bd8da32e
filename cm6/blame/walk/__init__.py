"""The steady walk, and what it needs: a history of the run, and the step's own passes in fp32."""
