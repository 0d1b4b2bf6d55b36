"""An evaluation's metrics, findings, figures and HTML page."""
