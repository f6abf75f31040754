"""Provisioners and runners, and the wire format that they share with the service."""
