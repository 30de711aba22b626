"""The replay service, through which nodes exchange experience, parameters and events.

`service.py` is its interface, which `in_memory.py` and `reverb_service.py` implement. The layout of items,
their priorities and the messages that travel beside them are here too. It may import `storage`, the kit,
`compute`, `envs`, `chunk.py` and `errors.py`.
"""
