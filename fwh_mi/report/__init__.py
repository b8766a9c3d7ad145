"""Terminal summaries, figures and HTML pages, drawn from results as plain data."""
