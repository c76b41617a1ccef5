"""Present results as tables, findings, figures, an HTML report and terminal output."""
