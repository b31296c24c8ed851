"""Laws that only older files hold. They run as they did, and none is designed any more."""
