"""This package reads text and tensor files, and writes files so that a crash never leaves half of one."""
