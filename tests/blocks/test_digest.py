import torch

from trinorm.blocks.triton.digest import digest, pieces_of


def test_every_change_shows_in_its_own_piece(device):
    matrix, flags = torch.randn(129, 256, device=device), torch.zeros(7, dtype=torch.bool, device=device)
    pieces = pieces_of([each.untyped_storage() for each in (matrix, flags, torch.empty(0, device=device))], device)
    changes = [
        (lambda: None, []),
        (matrix.neg_, [0, 1]),
        (lambda: matrix[:2].copy_(matrix[:2].flip(0)), [0]),
        (lambda: matrix.view(torch.int32)[-1, -1:].bitwise_xor_(1), [1]),
        (flags[-1:].logical_not_, [2]),
    ]
    for change, expected in changes:
        before = digest(pieces)
        change()
        assert (digest(pieces) != before).nonzero().flatten().tolist() == expected
