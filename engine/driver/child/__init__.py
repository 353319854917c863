"""What runs in a driver child.

It needs only the standard library and imports only itself, by relative name, so that it starts quickly and so that a
copy of it runs under any user's Python, from 3.8 on. It reports facts and judges none.
"""
