"""The portable kernels that a denoiser needs beside the row kit and attention."""
