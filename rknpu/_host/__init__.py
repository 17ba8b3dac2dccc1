"""The CPU's part of a product: converting layouts, and dispatching calls to the NPU's cores."""
