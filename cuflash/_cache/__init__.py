"""What a server does to keys before attention reads them: `rope` and `append_kv`."""
