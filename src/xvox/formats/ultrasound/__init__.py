"""Readers of functional ultrasound recordings: Iconeus SCAN, EchoFrame and AUTC."""
