"""The CPU's share of a product: the NPU's layouts, and the calls that keep its cores busy."""
