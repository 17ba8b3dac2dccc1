"""A real librknnrt.so around the virtual runtime, for programs that know nothing of npumat.

front.c has the vendor's symbols. On the first call it starts Python, unless the program is
Python, and cffi's embedding mode brings up host.py. From then on each symbol jumps straight to the
runtime's own C entry point. redirect.c makes the dynamic loader prefer this library to any other.
"""
