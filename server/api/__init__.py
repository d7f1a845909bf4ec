"""HTTP dialects, each a translation to and from one request and one event stream."""
