"""Tables in databases. SQLAlchemy is imported only when one is opened."""
