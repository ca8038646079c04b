from support.toy_operation import world

__all__ = ["world"]
