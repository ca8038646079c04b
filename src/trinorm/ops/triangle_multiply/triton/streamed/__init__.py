"""Steps of the stages for any width and arithmetic. Each is a kernel, whose results pass through memory."""
