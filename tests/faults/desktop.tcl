# A window that fills the screen, and prints what happens to it. A right click prints its text.
fconfigure stdout -encoding utf-8 -buffering line
wm geometry . 800x600+0+0
pack [text .text -background #2060c0] -fill both -expand yes
bind .text <ButtonPress> {puts "down %b %X %Y"}
bind .text <ButtonRelease> {puts "up %b %X %Y"}
bind .text <ButtonPress-3> {puts [.text get 1.0 end-1c]; .text delete 1.0 end; break}
bind .text <ButtonRelease-3> break
bind .text <Control-Shift-F5> {puts chord}
bind .text <F2> {clipboard clear; clipboard append [string repeat "\u017c\r\n" 3000]; puts copied}
tkwait visibility .text
focus -force .text
update
puts ready
