"""The one path that every product takes: plan, then encode A, multiply and the epilogue."""
