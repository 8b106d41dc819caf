"""Text to ids and back. Nothing here touches a tensor."""
