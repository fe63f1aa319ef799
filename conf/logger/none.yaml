# No training curves are written.
{}
