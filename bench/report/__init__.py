"""From measurements to verdicts, tables and a chart."""
