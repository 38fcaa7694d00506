"""Our own modules for ChatGLM2, ChatGLM3, GLM-4-9B and GLM-4V-9B, which keep the published tensor names."""
