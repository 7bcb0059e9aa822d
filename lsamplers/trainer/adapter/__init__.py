"""The only code that knows what Lightning keeps private."""
